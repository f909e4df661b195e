"""The controller's side of one attempt's workers: it starts, answers, watches and stops them."""
