# Time series of one or more sites, with no environment. The options are those of mftorch.LogsTask and
# mftorch.read_logs; null leaves one at its default.
_target_: mftorch.LogsTask

files: null # a file, a pattern, a list, or a file for each site
target: null # the site to be controlled
sources: null # the sites to learn from besides; all the others by default
train: null # [first, last] time of the target's logs to learn from; the rest is held out
lend: null # a period of the sources' logs to learn from, or a list of them

dynamics: null # the import path of your equations, such as plant.balance
exogenous: null # the state's columns that no action changes
controller: null # the import path of the rule in use, from an observation to an action

site: null
time: null
state: null
action: null
reward: null # a column, or {_target_: costs.reward, _partial_: true} for a function
extra: null
terminated: null
state_at: null
step: null
hold: null
missing: null
time_format: null
decimal: null
time_zone: null
sheet: null
pivot: null # [the column of variables, the column of values]
join: null
carry: null
genuine: null

action_levels: null
capacity: null
scaled: null
season: null

safe: null # these three need a controller, and no dynamics
history: null
max_action_change: null

gamma: null
action_mask: null
periodic: null
