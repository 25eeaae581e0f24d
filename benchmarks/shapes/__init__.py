"""Four shapes of load on keepwire and on other servers: `make bench`."""
