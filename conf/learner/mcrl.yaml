defaults:
  - /hydra/options/mcrl@_here_ # mftorch.papers.settings.MCRLSettings
  - _self_

_target_: mftorch.MCRL
