defaults:
  - /hydra/options/rbt@_here_ # mftorch.papers.settings.RBTSettings
  - _self_

_target_: mftorch.RBT
# A preset sets these through its `paper` section. Null is the Python default.
draws: ${oc.select:paper.draws,null}
