//! Retries that finish the job and never make the outage worse.
