pub mod model;
mod properties;
mod table;
