"""Tell a webhook when a problem starts and when it ends: `lifecycle` decides, and `alerter` acts."""
