defaults:
  - /hydra/options/built_in@_here_
  - _self_

_target_: mftorch.envs.nas_task
data: null # a table, or a folder of them from `mftorch nas-table`
dataset: null # null is ImageNet16-120; or cifar100, cifar10, cifar10-valid
case: null # null is i, the same search space in both fidelities; ii fixes one edge in the simulator
low_epochs: null # null is 10
