use crate::yard::Yard;

/// The same text as people's editors save it.
fn as_saved(text: &str) -> Vec<Vec<u8>> {
    let windows = text.replace('\n', "\r\n");
    let utf16 = format!("\u{feff}{windows}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        text.into(),
        windows.clone(),
        format!("\u{feff}{windows}"),
        format!("\n{text}\n\n"),
        text.trim_end().into(),
        text.replace('\n', "\r"),
    ];
    texts.into_iter().map(String::into_bytes).chain([utf16]).collect()
}

#[test]
fn directives_set_options_and_the_command_line_wins() {
    let yard = Yard::with_cpus(2);
    yard.write("job.sh", "#!/bin/sh\n#QYARD --name 'my job' -p 3 # why\n\n#qyard --cpus=2 --hold\n##QYARD --time 1s\necho $QYARD_CPUS $1\n");
    yard.ok("qyard submit -p -1 job.sh arg");
    let job = yard.show("1");
    assert_eq!(
        (job["name"].as_str(), job["priority"].as_i64(), job["time_limit_seconds"].as_f64()),
        (Some("my job"), Some(-1), None)
    );
    yard.write("job.sh", "echo edited since");
    assert_eq!(yard.ok("qyard release 1; qyard wait 1; qyard logs 1"), "2 arg");
}

#[test]
fn bad_directives_name_their_line() {
    let yard = Yard::new();
    yard.write("job.sh", "#!/bin/sh\n\n#QYARD --cpu 2\n");
    yard.says("qyard submit job.sh", 1, "job.sh, line 3: unexpected argument '--cpu'");
    yard.write("job.sh", "true\n#QYARD --cpus 2\n");
    yard.says("qyard submit job.sh", 0, "line 2: this directive is ignored");
    yard.write("job.sh", "#SBATCH \u{2013}c 2\ntrue");
    yard.says("qyard submit job.sh", 1, "job.sh, line 1: Invalid directive found");
    yard.write("job.sh", "#QYARD -o $USER.log\ntrue");
    yard.says("qyard submit job.sh", 1, "line 1: variables are not filled in");
    yard.write("job.sh", "#QYARD -o ~/log --chdir /\necho home");
    assert_eq!(yard.ok("qyard run job.sh; cat log"), "home");
}

#[test]
fn a_script_without_directives_runs_in_place_however_it_was_saved() {
    let yard = Yard::new();
    yard.ok("mkdir sub");
    let script = "#!/bin/bash -e\nif [ \"${BASH_SOURCE[0]}\" = \"$0\" ]; then\n  echo \"$(dirname \"$0\")|$1|\"\nfi\n";
    for (number, content) in as_saved(script).into_iter().enumerate() {
        yard.write("sub/job.sh", content);
        yard.ok(if number % 2 == 0 { "chmod +x sub/job.sh" } else { "chmod -x sub/job.sh" });
        assert_eq!(
            yard.output_of("qyard submit sub/job.sh 'a b'"),
            format!("{}|a b|", yard.path("sub").display()),
            "variant {number}"
        );
    }
}

#[test]
fn a_copied_script_runs_however_it_was_saved() {
    let yard = Yard::new();
    for content in as_saved("#!/usr/bin/env bash\n#QYARD --name saved\necho \"$QYARD_JOB_NAME|\"\n") {
        yard.write("job.sh", content);
        assert_eq!(yard.output_of("qyard submit job.sh"), "saved|");
        assert_eq!(yard.output_of("qyard submit < job.sh"), "saved|");
    }
    yard.write("prints.awk", "#!/usr/bin/awk -f\r\nBEGIN { print \\\r\n 7 }\r\n");
    assert_eq!(yard.output_of("qyard submit prints.awk"), "7");
    assert_eq!(yard.output_of("qyard submit <(echo 'echo piped')"), "piped");
    assert_eq!(yard.output_of("printf '#!/usr/bin/awk -f\\nBEGIN { print ARGV[1] }' | qyard submit - word"), "word");
}

#[test]
fn lines_become_tasks_however_the_file_was_saved() {
    let yard = Yard::new();
    for content in as_saved("a b\n\n  \n$(c)\n") {
        yard.write("lines", content);
        assert_eq!(
            yard.output_of("qyard submit --each-line lines -c 'echo \"$QYARD_TASK_ID:$QYARD_LINE|\"'"),
            "1:a b|\n2:$(c)|"
        );
    }
    yard.write("lines", "\r\n");
    yard.says("qyard submit --each-line lines true", 1, "no lines");
}
