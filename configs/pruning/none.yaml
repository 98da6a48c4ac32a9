sparsity: null
