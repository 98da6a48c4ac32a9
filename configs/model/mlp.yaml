_target_: metalearn.models.MLP
norm: none
skip: ${suggested.skip}
