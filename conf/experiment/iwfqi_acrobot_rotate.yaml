# @package _global_
defaults:
  - iwfqi_acrobot
  - _self_

env: { problem: acrobot_rotate }
