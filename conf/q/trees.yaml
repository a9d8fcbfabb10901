defaults:
  - /hydra/options/trees@_here_ # mftorch.settings.TreesSettings
  - _self_

_target_: mftorch.Trees
