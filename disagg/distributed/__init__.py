"""Process groups and collectives between the ranks of one worker."""
