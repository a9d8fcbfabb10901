defaults:
  - /hydra/options/mc@_here_ # mftorch.settings.MCSettings
  - _self_

_target_: mftorch.MC
