//! Taking figures in turn, and printing them beside qyard's.

use anyhow::Result;

pub(crate) type Contestant<'a> = (String, Box<dyn Fn() -> Result<f64> + 'a>);

pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Each round measures every contestant once, so that a noisy minute hits them all.
pub(crate) fn contest(rounds: usize, contestants: Vec<Contestant>) -> Result<Vec<(String, f64)>> {
    let mut samples = vec![Vec::new(); contestants.len()];
    for _ in 0..rounds {
        for ((_, measure), samples) in contestants.iter().zip(&mut samples) {
            // What the one before left unwritten must not slow this one.
            rustix::fs::sync();
            samples.push(measure()?);
        }
    }
    Ok(contestants.into_iter().zip(samples).map(|((name, _), samples)| (name, median(samples))).collect())
}

/// The first figure is qyard's.
pub(crate) fn print(title: &str, unit: &str, figures: &[(String, f64)]) {
    println!("\n{title}");
    for (number, (name, value)) in figures.iter().enumerate() {
        let ratio = if number == 0 || *value == 0.0 {
            String::new()
        } else {
            format!("qyard / this = {:.2}", figures[0].1 / value)
        };
        let precision = if *value < 100.0 { 2 } else { 0 };
        println!("{}", format!("  {name:<48}{value:>10.precision$} {unit:<9}{ratio}").trim_end());
    }
}
