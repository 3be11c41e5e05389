"""Timestamps, time zones and the calendar of periods. A timestamp counts microseconds since 1970, in UTC."""
