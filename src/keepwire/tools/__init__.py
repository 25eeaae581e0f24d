"""Programs that are built on the realtime core. The core never imports them."""
