defaults:
  - /hydra/options/built_in@_here_
  - _self_

_target_: mftorch.envs.iwfqi_paper_task
problem: null # null is puddle; or puddle_shared, acrobot, acrobot_rotate, dam
data: null # a folder with the authors' source samples; null rolls the sources out
