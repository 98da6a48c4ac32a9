# For algorithm=maml_trpo.
_target_: metalearn.rl.TrustRegion
max_kl: ${suggested.max_kl}
cg_steps: 10
damping: ${suggested.fisher_damping}
