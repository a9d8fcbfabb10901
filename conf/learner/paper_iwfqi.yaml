defaults:
  - /hydra/options/paper_iwfqi@_here_ # mftorch.papers.settings.PaperIWFQISettings
  - _self_

_target_: mftorch.PaperIWFQI
# A preset sets these through its `paper` section. Null is the Python default.
kernels: ${oc.select:paper.kernels,null}
reward_noise: ${oc.select:paper.reward_noise,null}
state_noise: ${oc.select:paper.state_noise,null}
gp_rows: ${oc.select:paper.gp_rows,null}
