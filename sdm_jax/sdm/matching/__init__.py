"""Our additions to SDM, which match patches and warp features by the tokens' fields."""
