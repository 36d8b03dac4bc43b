"""The names of kinds of torch's operations, without an in-place form's underscore."""

DRAWS = {
    "rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal",
    "bernoulli", "multinomial", "poisson", "uniform", "exponential", "random",
}  # fmt: skip
STATISTICS = {
    "sum", "mean", "std", "var", "std_mean", "var_mean", "norm", "max", "min", "amax", "amin",
    "median", "quantile", "nansum", "nanmean",
}  # fmt: skip

# Choices, which a rounding error can tip, so that the result jumps.
EXTREMES = {"argmax", "argmin", "max", "min"}
ROUNDINGS = {"round", "floor", "ceil", "trunc"}
SORTS = {"sort", "argsort"}
TOP_K = {"topk"}
# At a kink only the gradient jumps.
KINKS = {
    "relu", "relu6", "leaky_relu", "prelu", "hardtanh", "clamp", "clamp_min", "clamp_max",
    "l1_loss", "smooth_l1_loss", "max_pool1d", "max_pool2d", "max_pool3d",
    "adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d",
}  # fmt: skip
