sparsity: 0.5   # the final share of the included entries that is zero
start: null     # the outer step of the first pruning; null: a fifth of trainer.steps
end: null       # that of the last; null: three fifths, or start if that is later
rounds: 10      # 1 prunes at once, at start
include: null   # shell patterns; null: every weight of two or more dimensions
scope: global   # global | tensor
rewind: false
