-- A store as qyard 0.2.0 left it: one finished job, and two that wait.
INSERT INTO "blobs" VALUES(1,0,X'FCFF938C32E9613EDAE657CCFC7C54BFA2256764BA22253A7BEE1AD5B9870F0E',X'504154483D2F746D702F76322F62696E3A2F7573722F62696E3A2F62696E005057443D2F0051594152445F484F4D453D2F746D702F76322F730053484C564C3D31005F3D2F746D702F76322F62696E2F717961726400');
INSERT INTO "bookings" VALUES(1,'{"demand":{"cpus":1,"extras":null},"gpus":[],"cores":[]}');
INSERT INTO "dependencies" VALUES(3,2,-1,'succeeded',0);
INSERT INTO "endings" VALUES(1,0,1,0,0,'failed',1,NULL,NULL,'shepherd',1799075982289700,1799075982291117,1401,747,3452928,0,0,NULL,NULL);
INSERT INTO "events" VALUES(1,1,1799075982281421,'routed',NULL,NULL,'from auto to small');
INSERT INTO "events" VALUES(2,1,1799075982303779,'held',NULL,NULL,NULL);
INSERT INTO "jobs" VALUES(1,0,9200867700265933062,1799075982281421,2,0,1,NULL,60000000,NULL,0,NULL,'failed',NULL,0,0,0,0,0,0,1,0,1799075982289700,1799075982291117,1,NULL,NULL,0,X'66616C7365','false',0,0,0);
INSERT INTO "jobs" VALUES(2,0,-24411614389726615,1799075982303779,3,0,1,NULL,7200000000,NULL,0,NULL,'held',NULL,0,1,0,0,0,0,0,0,NULL,NULL,NULL,NULL,NULL,0,X'6563686F','echo $QYARD_QUEUE',0,0,0);
INSERT INTO "jobs" VALUES(3,0,2288663252381089097,1799075982307913,2,0,1,NULL,3600000000,NULL,0,NULL,'waiting','dependency',0,0,2,0,0,0,0,0,NULL,NULL,NULL,NULL,NULL,1,X'6563686F','echo $QYARD_LINE',0,0,0);
INSERT INTO "lines" VALUES(3,1,0,X'610A620A');
INSERT INTO "meta" VALUES('boot_id','8adb3d22-5167-4b8f-b5d9-34c4b73baf66');
INSERT INTO "meta" VALUES('config','{"document":{"site":{"host.cpus":"2","keep":"36500d"},"queues":{"auto":{"destinations":"small, batch"},"batch":{},"small":{"max.time":"1h"}},"complexes":{}},"overlay":{},"host_name":null,"queue_names":["batch","small","auto"],"is_shared":false}');
INSERT INTO "meta" VALUES('queue_names','["batch","small","auto"]');
INSERT INTO "spans" VALUES(2,0,0,1,0,'held',NULL,NULL);
INSERT INTO "spans" VALUES(3,1,0,1,0,'queued',NULL,NULL);
INSERT INTO "specs" VALUES(1,'0:6644004d909cf22c389d5aba3ad94','{"command":["false"],"script_at":null,"folder":"/","umask":18,"name":"false","input":null,"output":null,"error":null,"array":null,"has_lines":false,"limits":{},"warning":null,"scratch":false,"asked":{"time":60000},"has_default_shell":false,"mail_to":null,"on_end":null}',1,NULL);
INSERT INTO "specs" VALUES(2,'0:6644004d9618325868e4328930d86','{"command":["/bin/bash","-c","echo $QYARD_QUEUE"],"script_at":null,"folder":"/","umask":18,"name":"echo","input":null,"output":null,"error":null,"array":null,"has_lines":false,"limits":{},"warning":null,"scratch":false,"asked":{"time":7200000},"has_default_shell":true,"mail_to":null,"on_end":null}',1,NULL);
INSERT INTO "specs" VALUES(3,'0:6644004d971a3d414d2b8734d9074','{"command":["/bin/bash","-c","echo $QYARD_LINE"],"script_at":null,"folder":"/","umask":18,"name":"echo","input":null,"output":null,"error":null,"array":"1-2","has_lines":true,"limits":{},"warning":null,"scratch":false,"asked":{},"has_default_shell":true,"mail_to":null,"on_end":null}',1,NULL);
