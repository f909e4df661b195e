"""What users declare: deployments, their options, and the checked specs made from them."""
