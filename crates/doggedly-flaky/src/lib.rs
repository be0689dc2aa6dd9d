//! A misbehaving HTTP server, for tests, benchmarks and demos of doggedly.
