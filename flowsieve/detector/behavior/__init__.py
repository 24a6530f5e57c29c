"""The detector's behavior stage, which runs `flowsieve.behavior` across the members of a consumer group."""
