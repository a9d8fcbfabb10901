defaults:
  - /hydra/options/paper_fqi@_here_ # mftorch.settings.LearnerSettings
  - _self_

_target_: mftorch.PaperFQI
