defaults:
  - /hydra/options/fqi@_here_ # mftorch.settings.FQISettings
  - _self_

_target_: mftorch.FQI
