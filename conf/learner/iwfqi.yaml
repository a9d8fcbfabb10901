defaults:
  - /hydra/options/iwfqi@_here_ # mftorch.settings.IWFQISettings
  - _self_

_target_: mftorch.IWFQI
covar_module: null # the import path of a GPyTorch kernel, or of a function that makes one
mean_module: null # the same for a mean
