"""Why a job is slow. A node sums up its ranks' samples, and the head judges the sums."""
