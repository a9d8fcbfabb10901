defaults:
  - /hydra/options/network@_here_ # mftorch.settings.NetworkSettings
  - _self_

_target_: mftorch.Network
network: null # the import path of your own class or function
