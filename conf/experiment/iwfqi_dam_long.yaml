# @package _global_
defaults:
  - iwfqi_dam
  - override /learner: paper_fqi
  - _self_

budget: { episodes: 500 }
learner: { round_episodes: 10 }
