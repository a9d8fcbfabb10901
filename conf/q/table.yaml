defaults:
  - /hydra/options/table@_here_ # mftorch.settings.TableSettings
  - _self_

_target_: mftorch.Table
