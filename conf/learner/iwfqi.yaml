defaults:
  - /hydra/options/iwfqi@_here_ # mftorch.settings.IWFQISettings
  - _self_

_target_: mftorch.IWFQI
