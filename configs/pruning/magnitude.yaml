sparsity: 0.5   # the final share of the included entries that is zero
start: null     # the outer step of the first pruning; null: a fifth of trainer.steps
end: null       # the outer step of the last pruning; null: three fifths, or start if that is later
rounds: 10      # the number of prunings; with 1, it prunes at once, at start
include: null   # patterns of the parameters to prune; null: every weight of two or more dimensions
scope: global   # global ranks all included entries together; tensor prunes each tensor by the share
rewind: false   # at each pruning, return the surviving weights to their initial values
