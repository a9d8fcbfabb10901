defaults:
  - /hydra/options/fqi@_here_ # mftorch.settings.FQISettings
  - _self_

_target_: mftorch.FQI
covar_module: null # the import path of a GPyTorch kernel, or of a function that makes one
mean_module: null # the same for a mean
