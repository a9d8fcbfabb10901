defaults:
  - /hydra/options/mfmc@_here_ # mftorch.settings.MFMCSettings
  - _self_

_target_: mftorch.MFMC
