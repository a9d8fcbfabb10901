defaults:
  - /hydra/options/mfmc@_here_ # mftorch.settings.MFMCSettings
  - _self_

_target_: mftorch.MFMC
covar_module: null # the import path of a GPyTorch kernel, or of a function that makes one
mean_module: null # the same for a mean
