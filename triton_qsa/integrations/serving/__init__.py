"""What the servers' plugins share: their switches, who serves a call, start-up, and the recorder."""
