"""The two implementations of `hub.broker.Broker`: in memory for one node, and on Redis for a cluster."""
