//! Seeded property tests of gpumem's parsers. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` change the run.

mod exporter;
mod handles;
mod messages;
mod nccl_conf;
mod runner;
mod settings;
mod stubs;
