defaults:
  - /hydra/options/table@_here_ # mftorch.paper_settings.TableSettings
  - _self_

_target_: mftorch.models.table.Table
