"""Deals a dataset's rows to its consumers, in an order that can be resumed.

An epoch is one sequence of rows, fixed by the plan, the seeds' draws and the grain at which rows
are cut. The dealer gives it out in rounds, by counting rows, so a consumer's position is the start
of a round and how many rows it has taken. To resume, `restart` begins the execution at the last
mark before that round, and the rows between are dropped. If the number of consumers has changed,
`remainder` first takes out what the earlier ones were handed, and the rest is dealt afresh.
"""
