"""The equations, as pure tensor functions that know no model."""

# Added to the logit of a key that a query may not see. Finite, so that a padding row, which
# sees nothing, gives no NaN.
MASKED = -1e30
