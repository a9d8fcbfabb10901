defaults:
  - /hydra/options/rbt@_here_ # mftorch.paper_settings.RBTSettings
  - _self_

_target_: mftorch.learners.rbt.RBT
# A preset sets these through its `paper` section. Null is the Python default.
draws: ${oc.select:paper.draws,null}
