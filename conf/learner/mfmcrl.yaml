defaults:
  - /hydra/options/mfmcrl@_here_ # mftorch.papers.settings.MFMCRLSettings
  - _self_

_target_: mftorch.MFMCRL
# A preset sets these through its `paper` section. Null is the Python default.
low_returns: ${oc.select:paper.low_returns,null}
rollout_policy: ${oc.select:paper.rollout_policy,null}
