# @package _global_
defaults:
  - iwfqi_puddle
  - _self_

env: { problem: puddle_shared }
paper: { kernels: reward_only }
