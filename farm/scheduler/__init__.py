"""Which task runs on which worker: the queue, retries, pools and autoscaling. It runs on the driver."""
