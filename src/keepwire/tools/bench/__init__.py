"""A load tester for any server that speaks Pusher's protocol.

`Load` is the engine: subscribers (`Subscriber`) and signed publishes (`Api`) on one event loop, counted in a
`Tally`. `LoadPool` runs a Load in each of several processes, and `steps` raises the load until it fails.
"""
