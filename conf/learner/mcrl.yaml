defaults:
  - /hydra/options/mcrl@_here_ # mftorch.paper_settings.MCRLSettings
  - _self_

_target_: mftorch.learners.mcrl.MCRL
