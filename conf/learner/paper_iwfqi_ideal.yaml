defaults:
  - paper_iwfqi
  - _self_

ideal: true
reward_noise: ${oc.select:paper.ideal_reward_noise,null}
state_noise: ${oc.select:paper.ideal_state_noise,null}
