# A network, unless the task is small and discrete, where a table is exact
defaults:
  - network
  - _self_

_target_: mftorch.Auto
