"""Reading replies, the metrics, and their intervals. Only a metric with weights imports torch."""
