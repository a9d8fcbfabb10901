defaults:
  - /hydra/options/trees@_here_ # mftorch.paper_settings.TreesSettings
  - _self_

_target_: mftorch.models.trees.Trees
